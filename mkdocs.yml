site_name: trainmap
site_description: Parallel map-reduce over X-ray detector data
site_dir: build/site
strict: true
exclude_docs: /tools/
hooks: [docs/tools/hooks.py]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # The default fonts come from another host.
  features: [navigation.sections, navigation.footer, content.code.copy, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
extra_css: [manual.css]

markdown_extensions:
  - attr_list
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  # Dots and underscores separate words, so that "MeanStd" finds "tm.MeanStd".
  - search: {separator: '[\s\-,:!=\[\]()"`/._]+'}
  - mkdocstrings:
      handlers:
        python:
          paths: [build/docs-source]
          options:
            docstring_style: numpy
            docstring_section_style: list
            # The types are in the signatures, and **options stands for several parameters.
            docstring_options: {warn_missing_types: false, warn_unknown_params: false}
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            inherited_members: [__init__]
            separate_signature: true
            show_signature_annotations: true
            show_bases: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            line_length: 80

nav:
  - Start:
      - Overview: index.md
      - Tutorial: tutorial.md
      - Recipes: recipes.md
      - From tasks to calls: tasks.md
      - Glossary: glossary.md
      - Examples: examples.md
  - Reading data:
      - Sources and joins: sources.md
      - Frames and pulses: pulses.md
      - European XFEL runs: euxfel.md
      - HDF5 and Zarr: reading.md
      - Tables: tables.md
      - Following a run: follow.md
  - Computing:
      - Reducers: reducers.md
      - Writing kernels: kernels.md
      - Detectors: detectors.md
      - Geometry: geometry.md
      - Analyses: analyses.md
      - Events: events.md
      - Bragg peaks and droplets: peaks.md
      - Dataflow: dataflow.md
      - Command line: command-line.md
  - Large jobs:
      - Faults and logging: faults.md
      - Checkpoints and caches: checkpoints.md
      - Writing files: outputs.md
      - Clusters: clusters.md
  - Background:
      - Performance: performance.md
      - Stored formats: formats.md
      - Architecture: architecture.md
  # The hooks add a page for each section of api.md.
  - API reference:
      - All names: api.md
