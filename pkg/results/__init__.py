"""Results, reports and their files."""
