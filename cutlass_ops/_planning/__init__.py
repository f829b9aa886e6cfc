"""The menu, and how a plan is chosen, explained and tuned."""
