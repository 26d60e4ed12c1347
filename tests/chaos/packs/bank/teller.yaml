tools: [look, pay]
middleware: [recite]
llm:
  provider: mock
  script:
    - {tool_calls: [{name: look}], delay: 0.03}
    - {tool_calls: [{name: pay, args: {step: 1}}], delay: 0.03}
    - {tool_calls: [{name: look}, {name: pay, args: {step: 2}}], delay: 0.03}
    - {text: Done., delay: 0.03}
