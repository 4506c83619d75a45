"""The only code that decodes: from any image to the working image that features describe.

Stored features depend on every rule here. A change to the result for any file increments
`decode.DECODER_VERSION`, and `decode.needs_redecoding` must report the files that it affects.
"""
