tools: [look, put, pay, block]
middleware: [mirror]
llm:
  provider: mock
  script:
    - {tool_calls: [{name: pay}, {name: pay}]}
    - {tool_calls: [{name: pay}]}
    - {text: Done.}
