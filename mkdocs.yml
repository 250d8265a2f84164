site_name: vitfast
site_dir: build/site
use_directory_urls: false  # so that the site can be read from disk
strict: true
validation:
  nav: { omitted_files: warn }
  links: { absolute_links: warn, anchors: warn, unrecognized_links: warn }

nav:
  - Home: index.md
  - Start: [install.md, tutorial.md, supported.md]
  - Tasks: [serve.md, Search photos: search.md, precision.md, training.md, gpu.md, oscar.md, experiments.md]
  - Models: [vit-and-bert.md, vit-bert.md, vinvl.md]
  - Kernels: [ops.md, nms.md, gradient-mask.md]
  - Reference: [reference.md, commands.md, formats.md, limits.md, performance.md, changelog.md]
  - Development: [contributing.md, architecture.md, add-a-family.md, cuda.md]

hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/

theme:
  name: material
  font: false
  features: [content.code.copy]

markdown_extensions:
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3
      slugify: !!python/object/apply:pymdownx.slugs.slugify { kwds: { case: lower } }  # as GitHub does

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_options: { warn_missing_types: false, warn_unknown_params: false }
            docstring_section_style: list
            filters: ["!^_"]
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_source: false
