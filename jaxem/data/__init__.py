"""How rows reach an E step: conversion, checks, shards, chunks and samples."""
