system_prompt: Be brief.
tools: [look, put, pay, block]
middleware: [mirror]
llm:
  provider: mock
  script:
    - {tool_calls: [{name: look}], tokens_in: 30, tokens_out: 3}
    - {tool_calls: [{name: put}], tokens_in: 30, tokens_out: 3}
    - {tool_calls: [{name: pay}], tokens_in: 30, tokens_out: 3}
    - {tool_calls: [{name: look}], tokens_in: 30, tokens_out: 3}
    - {text: Done., tokens_in: 40, tokens_out: 4}
limits: {tool_timeout: 0.3}
