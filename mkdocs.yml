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
  - Tutorial: index.md
  - A first look: explore.md
  - Choosing a method: methods.md
  - Data and formulas: data.md
  - Errors and tests: inference.md
  - Interpreting a fit: interpretation.md
  - Markets and choices: markets.md
  - Panels: panels.md
  - Events, counts and survival: outcomes.md
  - Counts and many parts: counts.md
  - Summaries, tables and reports: publishing.md
  - Zeros and nests: zeros-and-nests.md
  - Penalties: penalties.md
  - Many fits, GPUs and clusters: many-fits.md
  - The methods compared: study.md
  - Saving a fit: saving.md
  - Command line: command-line.md
  - scikit-learn: scikit-learn.md
  - Your own loss or model: extending.md
  - Performance: performance.md
  - Validation: validation.md
  - Coming from R: from-r.md
  - API reference: api.md
  - Formulas: formulas.md
  - Architecture and contributing: architecture.md
