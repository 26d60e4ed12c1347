system_prompt: You help with orders.
llm: {provider: openai, model: gpt-4o-mini}
