"""What is measured, and how. Each kind of case gives a record that is ready for JSON."""
