"""A rank's copy of a user's loader, streams, and passes over one loader or several."""
