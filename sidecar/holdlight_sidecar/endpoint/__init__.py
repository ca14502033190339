"""A client for OpenAI-compatible APIs, shared by the endpoint engine and the model judge."""
