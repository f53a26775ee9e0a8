"""The forms that scores and labels take, and what a classifier got right and wrong."""
