"""The variational bound as a function of plain arrays. Start at `objective`."""
