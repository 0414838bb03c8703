name: gamma
