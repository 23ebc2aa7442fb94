"""Private: `--auto`, which makes frameworks report with no change to the job."""
