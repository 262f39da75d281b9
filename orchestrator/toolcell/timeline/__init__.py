"""What a job did and is doing, derived once from its events for the page, the terminal and the trace."""
