from tests.support.recipe_provider import SUPPLIES as SUPPLIES
