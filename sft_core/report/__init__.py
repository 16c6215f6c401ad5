"""Ways to look at data: rows with their masks, summaries in the terminal, and the HTML report."""
