site_name: Treadle
site_description: A typed, durable job queue for Python, on SQLite, PostgreSQL or Redis.
strict: true
hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/
not_in_nav: /source/
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # a reader's browser asks no other host for anything
  features: [content.code.copy, navigation.footer, navigation.sections]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            filters: ["!^_"]
            group_by_category: false
            heading_level: 3
            members_order: [__all__, source]
            merge_init_into_class: true
            separate_signature: true
            show_if_no_docstring: true
            show_labels: false
            show_root_toc_entry: false
            show_signature_annotations: true
            show_source: false

nav:
  - Start:
      - Quick start: index.md
      - Django: django.md
      - FastAPI: fastapi.md
      - Flask: flask.md
      - celery.md
      - pg-boss-bullmq.md
  - Write jobs:
      - tasks.md
      - values.md
      - retries.md
      - handlers.md
      - concurrency.md
      - dedupe.md
      - limits.md
      - tenants.md
      - schedules.md
      - topics.md
      - workflows.md
      - steps.md
      - approvals.md
      - output.md
      - transactions.md
      - testing.md
  - Run them:
      - workers.md
      - deployment.md
      - serverless.md
      - jobs.md
      - dashboard.md
      - history.md
      - monitoring.md
      - retention.md
  - Stores:
      - stores.md
      - apps.md
      - upgrading.md
      - moving.md
      - postgres.md
      - redis.md
  - Look up:
      - reference.md
      - cli.md
      - sql.md
      - guarantees.md
      - performance.md
      - architecture.md
