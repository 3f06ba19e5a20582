site_name: jaxem
theme: readthedocs
strict: true
nav:
  - index.md
  - catalogue.md
  - fitting.md
  - gaussian.md
  - hmm.md
  - analysis.md
  - sklearn.md
  - large-data.md
  - models.md
  - jax.md
  - performance.md
  - kernels.md
  - architecture.md
  - api.md
validation:
  anchors: warn
  omitted_files: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            separate_signature: true
            show_source: false
