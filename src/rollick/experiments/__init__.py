"""The work behind the commands: settings files, run folders, evaluation, videos and plots."""
