# @package _global_
# Hydra writes nothing into a run's folder: bbvi first makes sure that no other run is there.
defaults:
  - override /hydra/job_logging: none
  - override /hydra/hydra_logging: none
  - _self_

hydra:
  output_subdir: null
  job:
    chdir: false
  run:
    dir: outputs/${now:%Y-%m-%d_%H-%M-%S_%f}
  sweep:
    dir: outputs/${now:%Y-%m-%d_%H-%M-%S_%f}
  help:
    template: |
      Fit a model by variational inference:  bbvi-train [GROUP=OPTION ...] [KEY=VALUE ...]

      $APP_CONFIG_GROUPS
      Common keys:
        data.path, data.columns, data.text, data.encoding, data.validation
        model.components, model.topics, model.latent_dim, model.target, model.features, model.groups
        seed, batch_size, max_steps, max_epochs, effort, trainer.devices, trainer.accelerator, resume

      Examples:
        bbvi-train model=gmm
        bbvi-train model=gmm data.path=my.csv "data.columns=[width,height]" model.components=4
        bbvi-train -m model=gmm model.components=2,3,4
        bbvi-train model=glm data.path=my.csv model.target=visits likelihood=poisson
        bbvi-train model=lda data.path=reviews.csv data.text=review model.topics=10
        bbvi-train model=custom model.source=my.py:model model.observed=y data.path=my.csv
        bbvi-train resume=outputs/RUN
        bbvi-predict run=outputs/RUN data.path=new.csv

      All keys of a model: bbvi-train model=glm --cfg job.  Hydra's own flags: --hydra-help.
