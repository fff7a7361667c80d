site_name: jaxcoda
site_description: Regression on compositional data
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer]
markdown_extensions: [tables, pymdownx.superfences, toc]
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            members_order: source
            heading_level: 3
nav:
  - Tutorials:
      - Votes and budgets: index.md
      - Markets: markets.md
      - Panels: panels.md
      - Counts: counts.md
      - Time use and health: time-use.md
      - Geochemistry: geochemistry.md
  - Reference:
      - Data and formulas: data.md
      - Methods and models: methods.md
      - Errors and tests: inference.md
      - Effects: interpretation.md
      - Tables, pictures and reports: publishing.md
      - Penalties: penalties.md
      - Saving a fit: saving.md
      - Command line and files: command-line.md
      - scikit-learn and JAX: extending.md
      - Coming from R: from-r.md
      - Performance: performance.md
      - Validation: validation.md
      - API reference: api.md
  - Formulas: formulas.md
  - Architecture and contributing: architecture.md
