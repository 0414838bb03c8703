defaults:
  - application
  - _self_

run: null # the folder of a finished run
data:
  path: null

hydra:
  help:
    template: |
      Write rows.csv for new rows:  bbvi-predict run=RUN_DIR data.path=new.csv

      Reading options: data.encoding, data.delimiter, data.decimal, data.header, data.sheet, data.missing.
      Pass a run's custom code again, as file.py:name: model.source, likelihood.source, family.source, model.decoder.
      The file goes to a fresh folder under outputs/, or to hydra.run.dir.
