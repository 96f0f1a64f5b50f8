"""What runs an algorithm's gradient steps: torch, or the compiler in `fused`. Neither knows any algorithm."""
