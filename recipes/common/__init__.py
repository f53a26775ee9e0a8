"""What the recipes share: options, data sets, models and timing."""
