"""All that the commands show to a person, or write to the user's files."""
