"""OpenAI's Realtime protocol, over whichever of the tasks speak, transcribe, chat and converse are
served.
"""
