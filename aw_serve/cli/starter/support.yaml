# yaml-language-server: $schema=.schemas/agent.json
system_prompt: >
  You are a shop's support agent. Answer from the documents.
  Look an order up before you refund it.
tools: [find_order, refund]
knowledge: true  # Reads the folder `knowledge`: Markdown, Word, PDF, Excel and more

# This model follows a script, whatever it is asked. For a real one, set OPENAI_API_KEY and write:
# llm: {provider: openai, model: gpt-4o-mini}
llm:
  provider: mock
  script:
    - tool_calls: [{name: find_order, args: {order_id: A-1001}}]
    - tool_calls: [{name: refund, args: {order_id: A-1001, amount: 120}}]
    - text: I have seen to your refund for A-1001.
