# `make docs` builds the manual into site/. Pages are named by their paths in the repository: see docs/mkdocs_hook.py.
site_name: raytrain
strict: true
use_directory_urls: false  # so that site/index.html opens from a disk
hooks: [docs/mkdocs_hook.py]
watch: [README.md, examples]
extra_css: [docs/site.css]

theme:
  name: readthedocs
  highlightjs: false  # it would come from the network; Pygments colours the code during the build
  navigation_depth: 3

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight: {noclasses: true}
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false  # the source is only parsed, so the build loads neither torch nor Ray
            docstring_style: null
            extensions: [docs/mkdocs_hook.py:Doctests]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
            show_labels: false
            show_attribute_values: false

nav:
  - Start:
      - Overview: README.md
      - Tutorial: docs/tutorial.md
      - Coming from another trainer: docs/migrating.md
  - Jobs:
      - Running the examples: examples/README.md
      - Classification: examples/digits/README.md
      - Recognition: examples/asr/README.md
      - Vocoders: examples/vocoder/README.md
      - Separation: examples/separate/README.md
      - Speaker models: examples/speaker/README.md
      - Voice activity and streaming: examples/vad/README.md
      - Fine-tuning with LoRA: examples/whisper/README.md
      - Fine-tuning a language model: examples/gpt2/README.md
      - Corpora in shards: docs/shards.md
      - Large models: docs/large-models.md
  - Data:
      - Sources: docs/data.md
      - Audio: docs/audio.md
      - Chunking: docs/chunking.md
      - Batches and epochs: docs/batches.md
      - Preparing and augmenting: docs/transforms.md
  - Training:
      - Tasks and training: docs/training.md
      - Several optimizers: docs/optimizers.md
      - Hooks: docs/hooks.md
      - Resuming: docs/resume.md
      - Looking into a run: docs/debugging.md
      - Sweeps: docs/sweeps.md
      - Clusters: docs/clusters.md
  - Results:
      - Averaging: docs/averaging.md
      - Finding the best average: docs/search.md
      - Prediction: docs/prediction.md
      - The report: docs/report.md
      - Export: docs/export.md
  - Reference:
      - Commands: docs/commands.md
      - Config: docs/config.md
      - Python API: docs/api.md
      - Limits: docs/limits.md
  - Background:
      - Performance: docs/performance.md
      - An estimate for 1,000 GPUs: docs/scale.md
      - Architecture: docs/architecture.md
