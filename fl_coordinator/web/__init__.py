"""The plant's page, and the login and HTTP server that it shares with a cell's page."""
