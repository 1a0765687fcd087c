"""What any program needs: whole files, progress, records and worker processes."""
