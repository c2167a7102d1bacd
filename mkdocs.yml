site_name: stepmeter
site_description: Step metrics, bottleneck diagnosis and exact resumes for PyTorch training
strict: true
# Links end in .html, so the site also opens from a folder, without a server.
use_directory_urls: false

theme:
  name: material
  # The theme would otherwise load its fonts from Google.
  font: false
  features: [content.code.copy, navigation.footer, navigation.indexes, navigation.tabs, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
extra:
  generator: false
extra_css: [site.css]

# In a strict build, each of these warnings is an error.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3
      # The same anchors as on GitHub, so that one link works in both places.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_section_style: list
            filters: ["!^_"]
            line_length: 80
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_labels: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - Recipes:
      - recipes/lora-trl.md
      - recipes/grpo.md
      - recipes/slurm.md
      - recipes/spot-machines.md
      - recipes/multi-gpu.md
      - recipes/sweep.md
      - recipes/alerts.md
      - recipes/slow-run.md
      - recipes/hung-run.md
      - recipes/loss-spike.md
      - recipes/wandb-mlflow.md
  - Reference:
      - reference/index.md
      - Setting up:
          - reference/recording.md
          - reference/no-code-changes.md
          - reference/configs.md
          - reference/loop.md
          - reference/ranks.md
          - reference/trl.md
          - reference/optimizers.md
      - Speed and memory:
          - reference/explaining.md
          - reference/advice.md
          - reference/slow-steps.md
          - reference/mfu.md
          - reference/profiling.md
      - Checkpoints:
          - reference/checkpoints.md
          - reference/resuming.md
          - reference/sharded.md
          - reference/mirror.md
          - reference/time-limits.md
      - Controlling a run:
          - reference/steering.md
          - reference/spikes.md
          - reference/hangs.md
          - reference/alerts.md
          - reference/control.md
          - reference/callbacks.md
      - Results and files:
          - reference/command.md
          - reference/files.md
          - reference/events.md
          - reference/tensor-statistics.md
          - reference/tensor-log.md
          - reference/logging.md
      - Python API:
          - Monitor and Loop: reference/api.md
          - Built-in callbacks: reference/api-callbacks.md
          - Learning rate schedules: reference/api-schedules.md
          - Callback, Run and records: reference/api-run.md
          - Functions and errors: reference/api-functions.md
          - Tensor log: reference/api-tensor-log.md
  - Limits: limits.md
  - Performance: performance.md
  - Architecture: architecture.md
