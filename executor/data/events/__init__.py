"""Logs of users' events, and the histories and catalogues that come from them."""
