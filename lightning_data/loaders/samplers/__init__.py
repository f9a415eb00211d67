"""The samplers that we offer."""
