"""--standby: daemons that stay for the next run, and the short way to them."""
