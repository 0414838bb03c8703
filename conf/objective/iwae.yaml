name: iwae
