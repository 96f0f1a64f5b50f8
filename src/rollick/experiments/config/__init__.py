"""From presets, settings files and options to the plan of a run. Text is parsed, and never evaluated."""
