"""Chat templates in the two common styles of tool call."""


def _template(call):
    return (
        "{% if tools %}<|im_start|>system\nTools: {{ tools | tojson }}<|im_end|>\n{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
        "{% for c in m.tool_calls or [] %}" + call + "{% endfor %}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


TAGGED = _template(
    '<tool_call>\n{"name": "{{ c.function.name }}", "arguments": '
    "{{ c.function.arguments | tojson }}}\n</tool_call>"
)
"""As in Qwen's models."""
BARE = _template(
    '{"name": "{{ c.function.name }}", "parameters": {{ c.function.arguments | tojson }}}'
)
"""As in Llama 3."""
ONE_CALL = (
    "{% for m in messages if m.tool_calls and m.tool_calls | length > 1 %}{{ "
    "raise_exception('One.') }}{% endfor %}" + BARE
)
"""As in Llama 3, a message may have only one call."""
