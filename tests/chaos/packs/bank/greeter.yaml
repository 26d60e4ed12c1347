middleware: [recite]
llm: {provider: mock, script: [Hello.]}
