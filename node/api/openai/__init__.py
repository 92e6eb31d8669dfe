"""The files and fine-tuning jobs of OpenAI's API, so that its clients work with a node."""
