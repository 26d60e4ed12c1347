system_prompt: You do sums. Use the add tool rather than working them out.
tools: [add]

# To make the model real, set OPENAI_API_KEY and put this in place of the `llm` below:
#   llm: {provider: openai, model: gpt-4o-mini}
llm:
  provider: mock
  script:
    - tool_calls: [{name: add, args: {a: 2, b: 2}}]
    - text: The answer is 4.
