"""OpenAI's Realtime protocol, over any of the tasks speak, transcribe, chat and converse."""
