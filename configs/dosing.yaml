# Fits a drug's kinetics to 24 patients with repeated doses, each with a clearance and a volume.
name: dosing
data:
  name: 24_patients  # The columns patient, weight, hour, dose and conc.
model:
  kind: equations
  parameters:
    ka: {start: 1, min: 0}
    clearance: {start: 0.1, each_series: population}  # for each kg
    volume: {start: 1, each_series: population}
  states: {gut: 0, body: 0}
  derivatives:
    gut: -ka * gut
    body: ka * gut - clearance / volume * body
  doses:
    gut: dose
  observe:
    conc: body / (volume * weight)
  errors: proportional
