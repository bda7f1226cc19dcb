import pytest

from impala.config.secret_names import is_secret

SECRET = """
    key api_key apiKey APIKey APIKEY api-key X-Api-Key openai_key openaikey KEY_OPENAI api_keys api_key_2 private_key
    aws_access_key_id aws_secret_access_key token AUTH_TOKEN hfToken accesstoken token_value secret client_secret
    password PassWord pAsSwOrD passwd dbpassword db_pass pwd passphrase credentials auth Authorization cookie
    reward_model_token
"""
HARMLESS = """
    keyboard num_keys keys keys_to_action obs_key observation_keys goal_key key_color key_size monkey hockey hotkey
    max_tokens tokenizer pad_token token_dim api_key_file password_length author passes passenger compass bypass
    n_secretaries secretary size level
"""


@pytest.mark.parametrize("name", SECRET.split())
def test_a_secret_is_known_in_any_spelling(name):
    assert is_secret(name, "abc")


@pytest.mark.parametrize("name", HARMLESS.split())
def test_a_harmless_name_is_not_taken_for_a_secret(name):
    assert not is_secret(name, "abc")


@pytest.mark.parametrize(
    ("name", "value", "secret"),
    [
        ("password", 1234, True),
        ("token", 123456, True),
        ("key_row", 3, False),
        ("key_bonus", 0.5, False),
        ("use_api_key", True, False),
    ],
)
def test_a_number_can_be_a_secret_and_a_switch_cannot(name, value, secret):
    assert is_secret(name, value) == secret
