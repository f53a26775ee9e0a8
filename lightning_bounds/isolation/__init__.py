"""Running a model or reading data without leaving a trace."""
