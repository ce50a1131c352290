"""What an operator sees: reports, their totals, and the ways in which they are shown."""
