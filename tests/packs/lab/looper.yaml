tools: [look]
limits: {max_iter: 2}
llm: {provider: mock, script: [{tool_calls: [{name: look}]}]}
