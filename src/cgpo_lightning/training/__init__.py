"""Everything that runs inside a Lightning Trainer."""
