tools: [look]
llm: {provider: mock, script: [{tool_calls: [{name: look}]}, {text: It is all done.}]}
