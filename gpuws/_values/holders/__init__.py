"""Following references: to see what a cell can reach, and what holds some memory."""
