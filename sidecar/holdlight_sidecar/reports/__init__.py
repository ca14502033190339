"""What leaves Holdlight as a file: reports and exports."""
