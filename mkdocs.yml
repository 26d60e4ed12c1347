site_name: aw-serve
site_description: Runs LLM agents whose actions matter.
theme:
  name: material
  font: false  # Otherwise each page would call Google.
  features: [content.code.copy, navigation.footer, navigation.tabs, search.highlight]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}
markdown_extensions:
  - toc: {permalink: true}
  - pymdownx.superfences:
      custom_fences: [{name: mermaid, class: mermaid, format: !!python/name:pymdownx.superfences.fence_code_format ""}]
validation: {omitted_files: warn, unrecognized_links: warn, anchors: warn}
nav:
  - Home: README.md
  - Tutorial: tutorial.md
  - Guides:
      - Build an agent: [guides/tools.md, guides/mcp.md, guides/models.md, guides/documents.md, guides/memory.md, guides/attachments.md, guides/teams.md, guides/middleware.md]
      - Keep it safe: [guides/approvals.md, guides/waiting.md, guides/people.md, guides/notifications.md, guides/guards.md]
      - Connect it: [guides/chat.md, guides/calling.md]
      - Change it: [guides/testing.md, guides/evals.md, guides/rollouts.md]
      - Run it: [guides/deploying.md, guides/test-container.md, guides/console.md, guides/record.md, guides/backups.md, guides/privacy.md, guides/tenants.md, guides/runbook.md, guides/upgrading.md, migrating.md]
  - Reference:
      - What you write: [reference/agent-file.md, reference/evals.md, reference/settings.md, reference/chart.md]
      - What you call: [reference/commands.md, reference/http.md, reference/chat.md, reference/protocol.md, reference/python.md, reference/errors.md]
      - What an agent does: [reference/tools.md, reference/models.md, reference/attachments.md, reference/knowledge.md, reference/guards.md, reference/teams.md, reference/approvals.md, reference/parks.md]
      - What is kept: [reference/record.md, reference/audit.md, reference/privacy.md]
      - Running it: [reference/console.md, reference/tenants.md, reference/servers.md, reference/permissions.md, reference/dead-letters.md, reference/monitoring.md, reference/failures.md, reference/performance.md, reference/greentic.md]
      - Working on aw-serve: [reference/internals.md, reference/development.md]
  - Explanations: [guarantees.md, architecture.md]
