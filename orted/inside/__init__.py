"""What runs beside the ranks or in their interpreters, with the standard library only."""
